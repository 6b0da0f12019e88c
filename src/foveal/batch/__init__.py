"""Batch jobs. The output file is the record of what is done, so a job can stop anywhere."""
