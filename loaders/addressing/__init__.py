"""Read memory by raw address. No other package creates or dereferences one."""
