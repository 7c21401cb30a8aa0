FROM localhost/aenv-base
COPY make-history.sh /usr/local/bin/
USER user
WORKDIR /home/user
RUN bash /usr/local/bin/make-history.sh cookbook
WORKDIR cookbook
