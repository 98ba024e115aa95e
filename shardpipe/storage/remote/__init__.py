"""An address and a range go in, and bytes come out, whatever the network does on the way.

objects   one object in a store: checked for length and version, resumed after a cut
requests  a request to a store, and its refusal explained; writing and listing
links     the Hub's signed links, shared among a machine's processes
http      one HTTP request and its redirects, with no secret in a log or an error
stores/   each provider's endpoint, credentials and listing
"""
