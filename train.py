"""The same as `lm train`. Its code is in lm/cli/train.py, which runs lm/training/loop.py."""

try:
    from lm.cli import main
except ModuleNotFoundError as error:
    raise SystemExit(f"{error}. Run `make install`, then `source .venv/bin/activate`.") from None

if __name__ == "__main__":
    main("train")
