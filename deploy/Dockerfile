# From the repository's root: docker build -f deploy/Dockerfile -t nnservice .

# Any image with glibc, libseccomp2 (Debian and Ubuntu have it) and a python3 of 3.11 or later that can make a venv.
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
# More engines: openvino, litert or all.
ARG EXTRAS=""
COPY pyproject.toml constraints.txt README.md LICENSE /src/
COPY nnservice /src/nnservice
# pip compiles as it installs, which matters: on a read-only root, Python would otherwise do so at every start.
RUN python3 -m venv /opt/nnservice \
 && /opt/nnservice/bin/pip install --no-cache-dir --constraint /src/constraints.txt "/src${EXTRAS:+[$EXTRAS]}" \
 && /opt/nnservice/bin/pip uninstall --yes pip setuptools

FROM ${BASE}
COPY --from=build /opt/nnservice /opt/nnservice
ENV PATH=/opt/nnservice/bin:$PATH
# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
ENTRYPOINT ["nnservice"]
CMD ["serve", "--socket", "/run/nnservice/nn.sock"]
