"""Reading CSV, TSV, Parquet, NPZ and IDX files as tables."""
