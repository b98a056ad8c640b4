FROM python:3.11-slim
COPY . /src
RUN pip install --no-cache-dir -r /src/requirements.txt /src \
    && rm -r /src \
    && useradd --system tocsin \
    && install -d -o tocsin -m 700 /data
USER tocsin
ENV TOCSIN_HOME=/data
VOLUME /data
EXPOSE 8000
HEALTHCHECK CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/readyz')"]
CMD ["tocsin", "serve", "--host", "0.0.0.0"]
