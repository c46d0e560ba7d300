"""One driver for each way to load the workloads. A driver has:

    prepare(job)    optional: writes an index or a converted copy into `job.prepared`, before any clock starts
    batches(job)    batches without end, each a dict with the labels as "cls", and the payload or the other columns

Each uses the settings that were fastest for it in a sweep, with workers or threads by the number of cores.
"""
