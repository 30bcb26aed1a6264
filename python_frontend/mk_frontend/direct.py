"""Requests to our own servers, which must not go through the user's `http_proxy`."""

import urllib.request

open_direct = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
