"""All the reports of an evaluation."""

from lm.evaluation.folder import ResultsFolder
from lm.evaluation.results import shown
from lm.files import write_bytes, write_text
from lm.reports.table import format_csv


def write_reports(folder: ResultsFolder) -> None:
    from lm.reports.figure import draw_figure
    from lm.reports.page import render_page
    from lm.reports.rendering import figure_files

    everything = folder.read()
    results = shown(everything)
    # Excel needs the byte-order mark.
    write_text(folder.path / "results.csv", format_csv(everything), "utf-8-sig")
    figure = figure_files(lambda: draw_figure(results), "png", "svg")
    for kind, data in figure.items():
        write_bytes(folder.path / f"figure.{kind}", data)
    narrow = figure_files(lambda: draw_figure(results, narrow=True), "svg")
    page = render_page(results, folder.read_predictions, figure["svg"], narrow["svg"])
    write_text(folder.path / "report.html", page)
