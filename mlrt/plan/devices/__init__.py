"""Places a module on devices, by rewriting it into one that the usual planner can run.

`assignment` chooses where each op runs, `clusters` groups a device's ops into regions, and
`rewrite` replaces each region with a launch, and adds the transfers. Only placed programs import
this package, since it imports JAX.
"""
