"""The SSA intermediate representation: its data, ops, builder, verifier and interpreter."""
