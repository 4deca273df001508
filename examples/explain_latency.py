"""Predicts a call's latency, asks what would shorten it, and then profiles it into latency.html."""

import numpy as np
from branches import rng, score

import mlrt

inputs = (np.arange(512), *rng.standard_normal((2, 512, 512), np.float32))
program = mlrt.trace(score, *inputs)

for change, options in {
    "as it is": {},
    "on eight workers": {"workers": 8},
    "with a lookup of 1 ms": {"times": {"app.popularity": "1ms"}},
    "with both": {"workers": 8, "times": {"app.popularity": "1ms"}},
}.items():
    print(f"{change}: {mlrt.cost(program, **options).predicted_s * 1000:.1f} ms predicted")

program.run_sync(*inputs)  # The first call compiles native code.
with mlrt.profile() as profile:
    for _ in range(20):
        program.run_sync(*inputs)
print(f"\n{profile}")
profile.save_html("latency.html")
