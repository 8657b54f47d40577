import psutil


def worker_of(daemon, model):
    """The process that runs the model with this id."""
    return psutil.Process(next(row.worker_pid for row in daemon.status().models if model.startswith(row.id)))
