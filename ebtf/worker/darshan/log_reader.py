"""Read a Darshan log with PyDarshan. That aborts the process on a damaged log, so it runs in a worker."""

from typing import List

import darshan


def dump_log(path: str) -> List[str]:
    """Return the log at `path` as lines in the format of darshan-parser.

    The lines contain only the versions, the job, the modules that ran out of records, and the bytes read per file.
    """
    report = darshan.DarshanReport(path, read_all=False)
    job = report.metadata["job"]
    lines = [
        "# darshan log version: {}".format(job.get("log_ver", "")),
        "# metadata: lib_ver = {}".format(job["metadata"].get("lib_ver", "")),
        *(f"# {key}: {job[key]}" for key in ("uid", "jobid")),
        *(f"# {key}: {job.get(key + '_sec', job.get(key))}" for key in ("start_time", "end_time")),
    ]
    for module in sorted({"POSIX", "STDIO"}.intersection(report.modules)):
        if report.modules[module]["partial_flag"]:
            lines.append(f"# The {module} module contains incomplete data!")
        report.mod_read_all_records(module, dtype="dict")
        counter = module + "_BYTES_READ"
        for record in report.records[module]:
            filename = report.name_records[record["id"]]
            columns = (module, record["rank"], record["id"], counter, record["counters"][counter], filename)
            lines.append("\t".join(map(str, columns)))
    return lines
