"""All the reports of an evaluation."""

from lm.files import replacing, write_text
from lm.reports.table import format_csv
from lm.zeroshot.folder import ResultsFolder


def write_reports(folder: ResultsFolder) -> None:
    from lm.reports.figure import render_figure
    from lm.reports.page import render_page

    results = folder.read()
    write_text(
        folder.path / "results.csv", format_csv(results), "utf-8-sig"
    )  # Excel needs the mark.
    figure = render_figure(results)
    for kind, data in figure.items():
        with replacing(folder.path / f"figure.{kind}") as temporary:
            temporary.write_bytes(data)
    page = render_page(results, folder.read_predictions, figure["svg"])
    write_text(folder.path / "report.html", page)
