# This image has the C++ compiler and Python's headers. CUDA, with nvcc, comes from PyPI.
FROM python:3.11-bookworm
WORKDIR /src
COPY . .
ENV PIP_NO_CACHE_DIR=1 NVIDIA_DRIVER_CAPABILITIES=compute,utility
RUN pip install -c constraints.txt .
WORKDIR /root
EXPOSE 30000
ENTRYPOINT ["mk-runtime", "serve"]
