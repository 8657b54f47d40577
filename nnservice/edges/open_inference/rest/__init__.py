"""The protocol's REST form. JSON is translated to and from the messages of the gRPC form, whose edge does the work."""
