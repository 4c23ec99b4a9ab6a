"""The dataset format, as docs/format.md specifies it: columns, blocks, chunks, manifests, roots."""
