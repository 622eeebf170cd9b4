//! One-sided RDMA reads between registered buffers, behind a safe interface.

use std::io;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;
use std::time::Duration;

use sideway::ibverbs::AccessFlags;
use sideway::ibverbs::address::{AddressHandleAttribute, Gid, GidEntry, GidType};
use sideway::ibverbs::completion::{BasicCompletionQueue, PollCompletionQueueError, WorkCompletionStatus};
use sideway::ibverbs::device::DeviceList;
use sideway::ibverbs::device_context::{DeviceContext, Mtu, PortAttr, PortState};
use sideway::ibverbs::memory_region::MemoryRegion;
use sideway::ibverbs::protection_domain::ProtectionDomain;
use sideway::ibverbs::queue_pair::{
    BasicQueuePair, PostSendGuard, QueuePair, QueuePairAttribute, QueuePairState, SetScatterGatherEntry,
    WorkRequestFlags,
};

/// What the other end must know of a [`Link`]: its GID, its queue pair's number, its LID and its MTU.
pub type Address = [u8; 23];

fn failure(error: impl std::error::Error) -> io::Error {
    let causes = std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
    io::Error::other(Vec::from_iter(causes.map(ToString::to_string)).join(": "))
}

/// Returns the best port for traffic from a local address: the one that has the address, or else any that is up.
fn port_for(local: IpAddr) -> io::Result<(Arc<DeviceContext>, GidEntry, PortAttr)> {
    let devices =
        DeviceList::new().map_err(|_| io::Error::other("the verbs library or its kernel driver is missing"))?;
    let mut ports = vec![];
    for context in devices.iter().filter_map(|device| device.open().ok()) {
        for entry in context.query_gid_table().map_err(failure)? {
            let port = context.query_port(entry.port_num() as u8).map_err(failure)?;
            ports.extend((port.port_state() == PortState::Active).then(|| (context.clone(), entry, port)));
        }
    }
    let rank = |entry: &GidEntry| {
        let is_local = Ipv6Addr::from(entry.gid()).to_canonical() == local.to_canonical();
        (is_local, entry.gid_type() != GidType::RoceV1, !entry.gid().is_unicast_link_local())
    };
    ports.into_iter().max_by_key(|(_, entry, _)| rank(entry)).ok_or_else(|| io::Error::other("no device is up"))
}

/// Fails if this machine cannot do RDMA.
pub fn check() -> io::Result<()> {
    port_for(Ipv6Addr::UNSPECIFIED.into()).map(drop)
}

/// Memory that is registered with the device.
pub struct Region {
    // Fields are dropped in order, so the device has lost its access when the bytes are freed.
    registration: Arc<MemoryRegion>,
    bytes: Vec<u8>,
}

impl Region {
    /// Returns the region's bytes.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Returns the region's bytes for writing. A peer that reads meanwhile gets a mixture of old and new.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.bytes
    }

    /// Returns an encoded [`Offer`] of the region's first `length` bytes.
    pub fn offer(&self, length: usize) -> [u8; 16] {
        let address = self.bytes.as_ptr() as u128;
        let key = u128::from(self.registration.rkey());
        (address << 64 | key << 32 | length as u128).to_le_bytes()
    }
}

/// Bytes of another process that may be read: their address, their key and their length.
#[derive(Clone, Copy)]
pub struct Offer(u128);

impl From<[u8; 16]> for Offer {
    fn from(bytes: [u8; 16]) -> Offer {
        Offer(u128::from_le_bytes(bytes))
    }
}

impl Offer {
    /// Returns the number of bytes on offer.
    pub fn length(self) -> usize {
        self.0 as u32 as usize
    }
}

/// One end of a reliable connection. It has a protection domain of its own, so its peer reaches only its regions.
pub struct Link {
    queues: BasicQueuePair,
    completions: Arc<BasicCompletionQueue>,
    domain: Arc<ProtectionDomain>,
    entry: GidEntry,
    lid: u16,
    mtu: Mtu,
}

impl Link {
    /// Opens a link on the device that suits an address of this machine.
    pub fn open(local: IpAddr) -> io::Result<Link> {
        let (context, entry, port) = port_for(local)?;
        let domain = context.alloc_pd().map_err(failure)?;
        let completions = context.create_cq_builder().setup_cqe(4).build().map_err(failure)?;
        let mut builder = domain.create_qp_builder();
        builder.setup_send_cq(completions.clone()).setup_recv_cq(completions.clone()).setup_max_inline_data(0);
        let mut queues = builder.build().map_err(failure)?;
        let mut state = QueuePairAttribute::new();
        state.setup_state(QueuePairState::Init).setup_pkey_index(0).setup_port(entry.port_num() as u8);
        queues.modify(state.setup_access_flags(AccessFlags::RemoteRead)).map_err(failure)?;
        Ok(Link { queues, completions, domain, entry, lid: port.lid(), mtu: port.active_mtu() })
    }

    /// Returns the address to pass to the other end's [`Link::connect`].
    pub fn address(&self) -> Address {
        let mut address = [self.mtu as u8; 23];
        let number = self.queues.qp_number();
        address[..22]
            .copy_from_slice(&[&self.entry.gid().raw[..], &number.to_le_bytes(), &self.lid.to_le_bytes()].concat());
        address
    }

    /// Connects to the other end, after which each may read from the other.
    pub fn connect(&mut self, [gid @ .., n0, n1, n2, n3, l0, l1, mtu]: Address) -> io::Result<()> {
        let mut route = AddressHandleAttribute::new();
        let mut state = QueuePairAttribute::new();
        route.setup_dest_lid(u16::from_le_bytes([l0, l1])).setup_port(self.entry.port_num() as u8);
        route.setup_grh_dest_gid(&Gid { raw: gid }).setup_grh_src_gid_index(self.entry.gid_index() as u8);
        state.setup_state(QueuePairState::ReadyToReceive).setup_address_vector(route.setup_grh_hop_limit(64));
        state.setup_path_mtu(Mtu::from(u32::from(mtu).clamp(Mtu::Mtu256 as u32, self.mtu as u32)));
        state.setup_dest_qp_num(u32::from_le_bytes([n0, n1, n2, n3])).setup_rq_psn(0);
        self.queues.modify(state.setup_max_dest_read_atomic(1).setup_min_rnr_timer(12)).map_err(failure)?;
        // An unacknowledged packet is sent again after about a second, up to seven times.
        let mut state = QueuePairAttribute::new();
        state.setup_state(QueuePairState::ReadyToSend).setup_sq_psn(0).setup_max_read_atomic(1);
        self.queues.modify(state.setup_timeout(18).setup_retry_cnt(7).setup_rnr_retry(7)).map_err(failure)
    }

    /// Registers a region: one that the peer may read if `is_offered` is set, and otherwise one to read into.
    pub fn region(&self, length: usize, is_offered: bool) -> io::Result<Region> {
        let mut bytes = vec![0; length];
        let access = if is_offered { AccessFlags::RemoteRead } else { AccessFlags::LocalWrite };
        // SAFETY: the bytes never move, and outlive their registration. No peer may write them.
        let registration = unsafe { self.domain.reg_mr(bytes.as_mut_ptr() as usize, length, access) };
        Ok(Region { registration: registration.map_err(failure)?, bytes })
    }

    /// Reads the offered bytes into a region. If `check` fails meanwhile, the read is abandoned and the link is
    /// unusable.
    pub fn read(&mut self, offer: Offer, mut into: Region, check: impl Fn() -> io::Result<()>) -> io::Result<Region> {
        let target = into.bytes.get_mut(..offer.length()).ok_or(io::ErrorKind::InvalidInput)?;
        let mut posting = self.queues.start_post_send();
        let request = posting.construct_wr(0, WorkRequestFlags::Signaled);
        let request = request.setup_read((offer.0 >> 32) as u32, (offer.0 >> 64) as u64);
        // SAFETY: the target is within the region, which is given back only once the read has completed. On every other
        // way out it is dropped, which ends its registration first.
        unsafe { request.setup_sge(into.registration.lkey(), target.as_mut_ptr() as u64, target.len() as u32) };
        posting.post().map_err(failure)?;
        loop {
            match self.completions.start_poll().map(|mut poller| poller.next().map(|completion| completion.status())) {
                Ok(Some(status)) if status == WorkCompletionStatus::Success as u32 => return Ok(into),
                Ok(Some(status)) => return Err(io::Error::other(format!("a read has ended with status {status}"))),
                Ok(None) | Err(PollCompletionQueueError::CompletionQueueEmpty) => check()?,
                Err(error) => return Err(failure(error)),
            }
            std::thread::sleep(Duration::from_micros(20));
        }
    }
}
