"""Tables, figures and pages, made from the files that evaluations wrote."""
