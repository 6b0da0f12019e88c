from foveal.media.blobs import digest_of as digest_of
