//! Hands a mail to the admin's SMTP server.

use std::error::Error;
use std::io;
use std::path::Path;

use lettre::message::Mailbox;
use lettre::message::header::{ContentType, HeaderName, HeaderValue};
use lettre::transport::smtp::authentication::Credentials;
use lettre::transport::smtp::client::{Certificate, CertificateStore, Tls, TlsParameters};
use lettre::transport::smtp::extension::ClientId;
use lettre::{AsyncSmtpTransport, AsyncTransport, Tokio1Executor};

use super::{Failure, Message};
use crate::config::{Mail, Security, host_of};

/// SMTP's codes for a recipient that does not exist. Other permanent codes, such as that for a wrong
/// password, are the admin's to mend, and the mail waits for that.
const NO_SUCH_RECIPIENT: [u16; 3] = [550, 551, 553];

pub(super) struct Mailer {
    transport: AsyncSmtpTransport<Tokio1Executor>,
    from: Mailbox,
}

fn tls(config: &Mail, dir: &Path) -> Result<Tls, Box<dyn Error>> {
    let mut parameters = TlsParameters::builder(host_of(&config.server).into());
    if let Some(file) = config.ca.as_ref().map(|file| dir.join(file)) {
        let pem = std::fs::read(&file).map_err(crate::config::files::at(&file))?;
        parameters = parameters
            .certificate_store(CertificateStore::None)
            .add_root_certificate(Certificate::from_pem(&pem)?);
    }
    Ok(match config.security {
        Security::StartTls => Tls::Required(parameters.build()?),
        Security::Tls => Tls::Wrapper(parameters.build()?),
        Security::None => Tls::None,
    })
}

impl Mailer {
    pub fn new(config: &Mail, dir: &Path) -> io::Result<Mailer> {
        let from: Mailbox = config.from.parse().map_err(|_| {
            io::Error::other("notify.mail.from must be like gpus@example.org or \"GPUs <gpus@example.org>\"")
        })?;
        let port = config.server.rsplit_once(':').and_then(|(_, port)| port.parse().ok());
        let tls = tls(config, dir).map_err(|error| io::Error::other(format!("notify.mail: {error}")))?;
        let mut transport = AsyncSmtpTransport::<Tokio1Executor>::builder_dangerous(host_of(&config.server))
            .port(port.expect("the config is checked"))
            .hello_name(ClientId::Domain(from.email.domain().into()))
            .tls(tls);
        if let Some((user, password)) = config.user.clone().zip(config.password.clone()) {
            transport = transport.credentials(Credentials::new(user, password));
        }
        Ok(Mailer { transport: transport.build(), from })
    }

    pub async fn send(
        &self,
        message: &Message,
        (subject, body): (String, String),
        cluster: &str,
    ) -> Result<(), Failure> {
        let rejected = |error: &dyn Error| Failure::Rejected(error.to_string());
        // The same if a new leader sends it again, so that mail programs show it once.
        let (first, count) = (message.numbers[0], message.numbers.len());
        let id = format!(
            "<{first}.{count}.{}.{cluster}@{}>",
            message.notifications[0].unix_ms,
            self.from.email.domain()
        );
        let mail = lettre::Message::builder()
            .from(self.from.clone())
            .to(Mailbox::new(None, message.to.to_string().parse().map_err(|error| rejected(&error))?))
            .subject(subject)
            .message_id(Some(id))
            .header(ContentType::TEXT_PLAIN)
            // No out-of-office reply is wanted.
            .raw_header(HeaderValue::new(
                HeaderName::new_from_ascii_str("Auto-Submitted"),
                "auto-generated".into(),
            ))
            .body(body)
            .map_err(|error| rejected(&error))?;
        self.transport.send(mail).await.map(drop).map_err(|error| match error.status() {
            Some(code) if NO_SUCH_RECIPIENT.contains(&code.into()) => rejected(&error),
            _ => Failure::Temporary(error.to_string()),
        })
    }
}
