"""Services of the host process: its BLAS threads, mapped pages and cache folder."""
