"""A run's copy in a bucket or on another disk, laid out as the run's own folder is.

`contents.py` says what one holds, `uploader.py` keeps it up to date while the run trains,
`restoring.py` brings the run back from it, and `models.py` opens it as a MODEL.
"""
