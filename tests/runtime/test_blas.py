from tilert.runtime import blas


def test_blas_has_one_thread_until_the_last_user_leaves():
    libraries = blas._libraries()

    def threads():
        return {library["num_threads"] for library in libraries.info()}

    with libraries.limit(limits=2):
        before = threads()
        with blas.ONE_BLAS_THREAD:
            with blas.ONE_BLAS_THREAD:
                assert threads() <= {1}
            assert threads() <= {1}
        assert threads() == before
