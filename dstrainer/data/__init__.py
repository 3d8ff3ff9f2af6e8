"""Sample order, batches and the readers of training data.

To support a new data format, extend one table:

    a file type for text, such as Parquet      `FILE_TYPES` in text/file_types.py
    a row layout, such as a new chat schema    `ROW_LAYOUTS` in text/row_formats.py
    a file type for manifests of clips         `MANIFEST_READERS` in video/manifest.py

A file type yields rows and a layout turns a row into records, so every layout works in every file type that has rows.
"""
