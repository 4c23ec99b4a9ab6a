"""The WebDataset tar reader, which parses members, groups them into samples, and decodes those to rows."""
