"""Training, evaluation and work folders. The public ways in are `hyperjax.train` and `load`.

Start reading at `run`. Each module imports only those before it here: config, optimisation, steps,
devices, checkpoints, evaluation, sheets, curves, tensorboard, migration, workdir, leakage,
validate, probes, trained, transfer, loop, run.
"""
