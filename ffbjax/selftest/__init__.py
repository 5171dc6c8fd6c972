"""What `ffbjax check` runs: `cases` against `answers`, in a `worker` that `outcome` starts."""
