"""The files of `--external_plugins`, and the ms-swift imports that they may use."""
