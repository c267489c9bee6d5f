//! The public HTTP port.

use std::net::IpAddr;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderValue, Method, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Router};
use governor::{DefaultKeyedRateLimiter, Quota};
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use rustix::process::{Resource, getrlimit};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};
use tower::ServiceExt;

use crate::body::{self, Budget};
use crate::health::Health;
use crate::reply::{Refusal, acknowledge};
use crate::writer::Writer;
use crate::{Shared, delivery, slack};

/// Also how long a connection may be idle between requests.
const HEADER_TIMEOUT: Duration = Duration::from_secs(10);
const HEADER_BYTES_MAX: usize = 64 << 10;
/// Bounds a client that stops reading its replies.
const CONNECTION_LIFETIME: Duration = Duration::from_secs(600);
const FAREWELL_TIMEOUT: Duration = Duration::from_secs(45);
/// How long a connection that is to be closed may still start a request, which may be on its way already.
const LAST_CALL: Duration = Duration::from_secs(1);
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(10);
const CONNECTIONS_MAX: u64 = 2048;
const AUTH_FAILURES_A_MINUTE: NonZeroU32 = NonZeroU32::new(20).unwrap();
const TRACKED_CLIENTS_MAX: usize = 10_000;

struct Edge {
    shared: Arc<Shared>,
    writer: Writer,
    budget: Budget,
    failures: DefaultKeyedRateLimiter<IpAddr>,
}

/// Returns once `stop` has completed and the requests in flight have been answered.
pub(crate) async fn serve(
    socket: TcpListener,
    shared: Arc<Shared>,
    writer: Writer,
    health: Arc<Health>,
    stop: impl Future<Output = ()>,
) {
    let failures = DefaultKeyedRateLimiter::keyed(Quota::per_minute(AUTH_FAILURES_A_MINUTE));
    let edge = Arc::new(Edge { budget: Budget::new(shared.home.path().to_owned()), shared, writer, failures });
    let ready = Arc::clone(&health);
    let router = Router::new()
        .route("/healthz", get(async move || health.liveness()).fallback(receive))
        .route("/readyz", get(async move || ready.readiness(false).await).fallback(receive))
        .fallback(receive)
        .with_state(edge);

    // The store and the kernels need descriptors too.
    let allowed =
        getrlimit(Resource::Nofile).current.map_or(CONNECTIONS_MAX, |files| CONNECTIONS_MAX.min(files * 3 / 4));
    let connections = Arc::new(Semaphore::new(allowed as usize));
    let (stopping, stop_seen) = watch::channel(());
    let accepting = tokio::spawn(async move {
        while let Ok(permit) = Arc::clone(&connections).acquire_owned().await {
            match socket.accept().await {
                Ok((stream, peer)) => {
                    let conversation = converse(stream, peer.ip(), router.clone(), stop_seen.clone());
                    tokio::spawn(async move { (conversation.await, permit) });
                }
                Err(error) => {
                    tracing::warn!("a connection could not be accepted: {error}");
                    sleep(Duration::from_millis(100)).await;
                }
            }
        }
    });
    stop.await;
    accepting.abort();
    stopping.send_replace(());
    let _ = timeout(SHUTDOWN_TIMEOUT, stopping.closed()).await;
}

async fn converse(stream: TcpStream, client: IpAddr, router: Router, mut stopping: watch::Receiver<()>) {
    let _ = stream.set_nodelay(true);
    let closing = AtomicBool::new(false);
    let say_goodbye = |mut response: Response| {
        if closing.load(Ordering::Relaxed) {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        response
    };
    let service = router.into_service().map_response(say_goodbye).map_request(move |mut request: Request<_>| {
        request.extensions_mut().insert(client);
        request
    });
    let mut builder = http1::Builder::new();
    builder
        .timer(TokioTimer::new())
        .header_read_timeout(HEADER_TIMEOUT)
        .max_buf_size(HEADER_BYTES_MAX)
        .half_close(true);
    let mut connection =
        std::pin::pin!(builder.serve_connection(TokioIo::new(stream), TowerToHyperService::new(service)));
    tokio::select! {
        _ = connection.as_mut() => return,
        _ = stopping.changed() => {}
        () = sleep(CONNECTION_LIFETIME) => {}
    }
    closing.store(true, Ordering::Relaxed);
    if timeout(LAST_CALL, connection.as_mut()).await.is_err() {
        connection.as_mut().graceful_shutdown();
        let _ = timeout(FAREWELL_TIMEOUT, connection).await;
    }
}

async fn receive(State(edge): State<Arc<Edge>>, Extension(client): Extension<IpAddr>, request: Request) -> Response {
    let started = Instant::now();
    let response = answer(&edge, client, request).await;
    match response.status() {
        status if status.is_success() => edge.shared.metrics.time_ack(started.elapsed()),
        status => edge.shared.metrics.count_refusal(status.as_u16()),
    }
    response
}

async fn answer(edge: &Edge, client: IpAddr, request: Request) -> Response {
    let (head, mut body) = request.into_parts();
    let refusal = match edge.take(&head, &mut body).await {
        Ok(response) => return response,
        Err(refusal) => refusal,
    };
    body::discard(body);
    edge.writer.log.rejected(&edge.routes(&head), &head, client, &refusal);
    match refusal {
        // Counted only after the signature has failed, so a good sender at the same address is never slowed.
        Refusal::BadSignature(_) if !edge.tolerates_failure_by(client) => {
            return Refusal::TooManyFailures.into_response();
        }
        Refusal::BadSignature(_) | Refusal::Malformed(_) => {
            tracing::warn!(%client, path = ?head.uri.path(), "refused: {refusal}")
        }
        _ => {}
    }
    refusal.into_response()
}

impl Edge {
    async fn take(&self, head: &Parts, body: &mut Body) -> Result<Response, Refusal> {
        if head.method == Method::POST && head.uri.path().starts_with(slack::http::PATH_PREFIX) {
            let (bytes, _share) = self.budget.read(body).await?;
            return slack::http::receive(&self.shared, &self.writer, &head.headers, &bytes).await;
        }
        let routes = self.routes(head);
        if routes.is_empty() {
            return Err(Refusal::NoRoute);
        }
        let (bytes, share) = self.budget.read(body).await?;
        let sort = move || delivery::sort(routes, &head.headers, &bytes, &self.writer.log, &self.shared.polls);
        let mut sorted = if share.is_some() { tokio::task::block_in_place(sort) } else { sort() }?;
        let mut receipts = if sorted.arrivals.is_empty() {
            Vec::new()
        } else {
            self.writer.store(None, sorted.arrivals, share).await?.receipts
        };
        receipts.append(&mut sorted.ignored);
        Ok(acknowledge(&receipts))
    }

    fn routes(&self, head: &Parts) -> Vec<delivery::Route> {
        let (path, mut routes) = (head.uri.path().trim_end_matches('/'), Vec::new());
        for served in self.shared.catalog.flows().values().filter(|_| head.method == Method::POST) {
            let bindings = served.flow.ingress.iter().enumerate();
            let matching = bindings
                .filter(|(_, binding)| binding.route().is_some_and(|route| route.trim_end_matches('/') == path));
            routes.extend(matching.map(|(index, _)| (Arc::clone(served), index)));
        }
        routes
    }

    fn tolerates_failure_by(&self, client: IpAddr) -> bool {
        if self.failures.len() >= TRACKED_CLIENTS_MAX {
            self.failures.retain_recent();
        }
        self.failures.len() < TRACKED_CLIENTS_MAX && self.failures.check_key(&client).is_ok()
    }
}
