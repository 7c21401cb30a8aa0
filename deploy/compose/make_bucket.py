"""`make_bucket.py URL BUCKET` waits for an S3 server, and makes the bucket if it lacks it."""

import sys
import time
from contextlib import suppress

import boto3
from botocore.exceptions import BotoCoreError, ClientError

_WAIT_SECONDS = 300

url, bucket = sys.argv[1:]
s3 = boto3.client("s3", endpoint_url=url, region_name="us-east-1")
deadline = time.monotonic() + _WAIT_SECONDS
while True:
    try:
        with suppress(s3.exceptions.BucketAlreadyExists, s3.exceptions.BucketAlreadyOwnedByYou):
            s3.create_bucket(Bucket=bucket)
        break
    except (BotoCoreError, ClientError) as error:
        if time.monotonic() > deadline:
            sys.exit(f"Error: cannot make the bucket {bucket} at {url}: {error}")
        time.sleep(1)
