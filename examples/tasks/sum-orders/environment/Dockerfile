FROM localhost/aenv-base
WORKDIR /app
COPY orders.csv .
