"""Profiles of real calls, cost estimates of predicted ones, and their reports.

`profiles` records calls, and `analysis` turns their event logs into `records`, the saved form.
`json_summary`, `text_reports`, `html_report` and `chrome_trace` each present those records.

The glossary in docs/architecture.md defines the project's terms, such as *stream*, *op id* and
*region*.
"""
