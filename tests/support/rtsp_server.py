"""A camera on loopback, for the system's Python: rtsp_server.py VIDEO.mp4 PORT USER PASSWORD LIVE.

It prints its port, and then the number of each frame as it sends it.
"""

import sys

import gi

gi.require_version("Gst", "1.0")
gi.require_version("GstRtspServer", "1.0")
from gi.repository import GLib, Gst, GstRtspServer  # noqa: E402

video, port, user, password, live = sys.argv[1:]
Gst.init(None)


def tell(_, buffer):
    print(round(30 * buffer.pts / Gst.SECOND), flush=True)


factory = GstRtspServer.RTSPMediaFactory()
factory.set_launch(f"( filesrc location={video} ! qtdemux ! identity name=pace sync={live} ! rtph264pay name=pay0 )")
factory.connect("media-configure", lambda _, media: media.get_element().get_by_name("pace").connect("handoff", tell))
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
GLib.io_add_watch(0, GLib.PRIORITY_DEFAULT, GLib.IO_HUP, lambda *_: sys.exit())  # it ends with the tests
GLib.MainLoop().run()
