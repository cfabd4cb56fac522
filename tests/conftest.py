import os

os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# NumPyro runs two chains in parallel, and JAX reads this only when it is first used.
os.environ.setdefault("XLA_FLAGS", "--xla_force_host_platform_device_count=2")
