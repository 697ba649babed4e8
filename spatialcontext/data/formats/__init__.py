"""One reader for each annotation format. Each returns a `ParsedDataset`, which `data.loading` validates.

`discovery.read_annotations` detects the format and calls its reader.
"""
