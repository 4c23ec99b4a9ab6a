"""The chunk rewriter, which de-duplication, deletion and compaction share."""
