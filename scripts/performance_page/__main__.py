from scripts.performance_page import pages, plots, reports

saved = reports.load(reports.RESULTS)
for path, text in pages.render(saved).items():
    path.write_text(text, encoding="utf-8", newline="\n")
plots.save_all(saved, reports.RESULTS)
