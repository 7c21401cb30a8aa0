# The template that E2B's code interpreter SDKs start by default. See docs/code-interpreter.md.
FROM localhost/aenv-base
USER root
WORKDIR /opt/code-interpreter

COPY setup/python.sh setup/constraints.txt setup/
RUN sh setup/python.sh

ARG LANGUAGES="bash javascript r java"
COPY setup/languages.sh setup/install_node.py setup/
RUN sh setup/languages.sh

ARG LIBRARIES="aiohttp beautifulsoup4 bokeh gensim imageio joblib librosa matplotlib nbformat nltk \
numpy opencv-python-headless openpyxl pandas pillow plotly pytest python-docx pytz requests \
scikit-image scikit-learn scipy seaborn soundfile spacy sympy textblob xarray xlrd"
COPY setup/libraries.sh setup/
RUN sh setup/libraries.sh

COPY start.sh ./
COPY node/ node/
COPY aenv_interpreter/ aenv_interpreter/
COPY aenv_kernel/ aenv_kernel/
RUN ln -s "$PWD/aenv_kernel" "$(python3 -c 'import site; print(site.getsitepackages()[0])')" \
    && python3 -m compileall -q aenv_interpreter aenv_kernel

ENV LANG=C.UTF-8
USER user
WORKDIR /home/user
CMD ["sh", "/opt/code-interpreter/start.sh"]
