"""The same as `lm train`. Follow it through lm/cli/train.py, to lm/api/training.py."""

try:
    from lm.cli import main
except ModuleNotFoundError as error:
    raise SystemExit(f"{error}. Run `make install`, then `source .venv/bin/activate`.") from None

if __name__ == "__main__":
    main("train")
