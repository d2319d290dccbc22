# The weights are small enough to live in git, so there is nothing to download.
large_files: []
