"""A snapshot store in an S3 bucket."""
