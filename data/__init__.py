"""Turn text and code into token files, and token files into batches."""
