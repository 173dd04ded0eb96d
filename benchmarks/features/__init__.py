"""What each feature costs against a plain request, through HTTP and the Python API."""
