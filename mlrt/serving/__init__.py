"""`mlrt serve`: the Open Inference Protocol over HTTP, with Starlette on Hypercorn."""
