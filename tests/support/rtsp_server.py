"""A camera on loopback, for the system's Python: rtsp_server.py VIDEO.mp4 PORT USER PASSWORD LIVE LAST.

It prints its port. It sends no frame past the number LAST, which each line of standard input replaces.
"""

import os
import sys
import threading

import gi

gi.require_version("Gst", "1.0")
gi.require_version("GstRtspServer", "1.0")
from gi.repository import GLib, Gst, GstRtspServer  # noqa: E402

video, port, user, password, live, last = sys.argv[1:]
allowed = threading.Condition()
Gst.init(None)


def hold(_, buffer):
    with allowed:
        allowed.wait_for(lambda: round(30 * buffer.pts / Gst.SECOND) <= float(last))


def listen():
    global last
    for line in sys.stdin:
        with allowed:
            last = line
            allowed.notify_all()
    os._exit(0)  # it ends with the tests


factory = GstRtspServer.RTSPMediaFactory()
factory.set_launch(f"( filesrc location={video} ! qtdemux ! identity name=pace sync={live} ! rtph264pay name=pay0 )")
factory.connect("media-configure", lambda _, media: media.get_element().get_by_name("pace").connect("handoff", hold))
permissions = GstRtspServer.RTSPPermissions()
for permission in ("media.factory.access", "media.factory.construct"):
    permissions.add_permission_for_role("user", permission, True)
factory.set_permissions(permissions)

token = GstRtspServer.RTSPToken()
token.set_string("media.factory.role", "user")
authentication = GstRtspServer.RTSPAuth()
authentication.add_basic(GstRtspServer.RTSPAuth.make_basic(user, password), token)

server = GstRtspServer.RTSPServer(address="127.0.0.1", service=port)
server.set_auth(authentication)
server.get_mount_points().add_factory("/camera", factory)
server.attach(None)
print(server.get_bound_port(), flush=True)
threading.Thread(target=listen).start()
GLib.MainLoop().run()
