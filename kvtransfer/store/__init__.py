"""The shared KV pool: full blocks in a Mooncake store, where they outlive every worker."""
