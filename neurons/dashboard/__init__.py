"""A validator's report as web pages, a page that stands alone, and a sheet.
Everything here reads the validator's folder: the latest report, and a bounded history."""
