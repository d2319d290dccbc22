"""Case discovery, and the readers and writers of scans, masks, tables and JSON documents."""
