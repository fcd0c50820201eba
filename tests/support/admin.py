"""The admin API, as a test calls it."""


def admin_of(server, key):
    def call(method, path, body=None, status=200, **options):
        response = server.request(method, f"/admin/api{path}", json=body, key=key, **options)
        assert response.status_code == status, response.text
        return response.json()

    return call
