"""The rows of tables: Parquet, Arrow and CSV."""
