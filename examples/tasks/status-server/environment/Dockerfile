FROM localhost/aenv-base
ENV STATUS_PORT=8080
WORKDIR /srv/site
RUN echo "all is well on port $STATUS_PORT" > status.txt
