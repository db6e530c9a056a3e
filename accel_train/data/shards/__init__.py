"""WebDataset tar files and Parquet files, read as they are from a disk or a store."""
