"""Which request runs next, on which cores and in which worker; and what follows when a worker dies."""
