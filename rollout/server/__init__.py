"""Chat APIs over HTTP on the live weights, and their calls joined into rows.

``http`` hands a request to its protocol, which translates it to a ``Call``. The request's
``episode`` makes that a prompt and keeps what was sampled, and ``dispatcher`` runs it in a session.
"""
